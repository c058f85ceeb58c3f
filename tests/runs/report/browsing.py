"""Headless Chromium, and what tests ask of it."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from selenium import webdriver

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


@contextmanager
def running_chromium(profile):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.fail("these tests need chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in [*FLAGS.split(), f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def show_as(browser, width, scheme="light", height=700):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.innerText)"
    return browser.execute_script(script, selector)


def text(browser, selector):
    return " ".join(" ".join(texts(browser, selector)).split())


def click(browser, selector):
    browser.find_element("css selector", selector).click()


def assert_fits(browser, name):
    """At a phone's width and a desktop's. With DRIFTGATE_TEST_SCREENSHOTS set to a folder, both are saved."""
    for width in (375, 1100):
        show_as(browser, width)
        assert (
            browser.execute_script("const d = document.documentElement; return d.scrollWidth - d.clientWidth")
            == 0
        )
        if folder := _SCREENSHOTS:
            show_as(browser, width, height=browser.execute_script("return document.body.scrollHeight"))
            browser.save_screenshot(Path(folder, f"{name}-{width}.png"))
    show_as(browser, 1100)


_SCREENSHOTS = os.environ.get("DRIFTGATE_TEST_SCREENSHOTS")
