"""Coverage-guided fuzzers for the SSE splitter, the reply readers and the log readers. CI does not run them.

atheris is not a dev dependency. Install it apart from the environment, and name a target and its seconds:

    .venv/bin/pip install --target build/atheris atheris
    PYTHONPATH=build/atheris .venv/bin/python -m bench.fuzz sse|replies|logs SECONDS [LIBFUZZER_FLAGS]

A finding ends the run with a traceback, and its input is kept in `build/fuzz/TARGET/`. Give that file in
place of SECONDS to run it again. The corpus stays there too, so the next run goes on from it.

A target is a module with `seeds()`, and a `check(data)` that raises on a defect.
"""
