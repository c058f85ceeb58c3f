"""Exit with 0 if the proxy at DRIFTGATE_ADMIN is ready, or if the URL given as an argument answers 200."""

import os
import sys
from urllib.request import ProxyHandler, build_opener

LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}

host, _, port = (os.environ.get("DRIFTGATE_ADMIN") or ":8401").rpartition(":")
url = sys.argv[1] if sys.argv[1:] else f"http://{LOOPBACK.get(host, host)}:{port}/readyz"
try:
    build_opener(ProxyHandler({})).open(url, timeout=4).close()
except OSError as error:
    sys.exit(f"{url}: {error}")
