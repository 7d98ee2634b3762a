"""Headless Chromium, and what the tests do with it."""

import base64
import json
import os
from pathlib import Path

from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.support.ui import WebDriverWait

from tests.conftest import program


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    quiet = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    quiet += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    for flag in quiet + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))


class Browser:
    def __init__(self, driver):
        self.driver, self.script, self.devtools = driver, driver.execute_script, driver.execute_cdp_cmd

    def visit(self, path, width, address="", is_dark=False):
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.devtools("Emulation.setDeviceMetricsOverride", screen)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if is_dark else "light"}
        self.devtools("Emulation.setEmulatedMedia", {"features": [scheme]})
        self.driver.get("about:blank")
        self.driver.get_log("performance")
        self.driver.get(Path(path).as_uri() + address)
        self.settle()
        events = [json.loads(entry["message"])["message"] for entry in self.driver.get_log("performance")]
        sent = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
        assert {url for url in sent if not url.startswith("data:")} == {Path(path).as_uri()}
        self.check(width)

    def settle(self):
        self.driver.execute_async_script("setTimeout(arguments[0], 30)")
        self.wait(lambda: self.all("[data-drawn]"))
        assert [entry for entry in self.driver.get_log("browser") if entry["level"] == "SEVERE"] == []

    def wait(self, until):
        return WebDriverWait(self.driver, 30, 0.02).until(lambda _: until())

    def check(self, width):
        """Nothing sticks out, each chart is drawn, and a table's labels stay in view when it is scrolled."""
        assert self.script("return document.documentElement.scrollWidth") <= width
        assert all(one.find_element("css selector", "svg").size["width"] > 300 for one in self.shown(".chart"))
        for table in self.shown(".scroll:has(tbody th)"):
            self.script("arguments[0].scrollLeft = 9999", table)
            label = table.find_element("css selector", "tbody th").rect
            assert label["x"] >= 0 and label["x"] + label["width"] < width

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def shown(self, selector):
        return self.script(
            "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())", selector
        )

    def one(self, selector):
        return self.shown(selector)[0]

    def texts(self, selector):
        return self.script("return arguments[0].map(e => e.innerText ?? e.textContent)", self.shown(selector))

    def text(self):
        return self.texts("main")[0]

    def click_link(self, text):
        self.shown("a")[self.texts("a").index(text)].click()
        self.settle()

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()
        self.settle()

    def back(self):
        self.driver.back()
        self.settle()

    def line_colours(self):
        lines = self.script(
            "return arguments[0].map(p => [p.__data__.datum.model, p.getAttribute('stroke')])",
            self.all(".mark-line path"),
        )
        return [tuple(pair) for pair in lines if pair[0]]

    def copied(self, table, kind):
        self.devtools("Browser.grantPermissions", {"permissions": ["clipboardReadWrite", "clipboardSanitizedWrite"]})
        self.one(f"[data-table={table}][data-copy={kind}]").click()
        self.wait(lambda: self.texts(".status") == ["Copied."])
        return self.driver.execute_async_script("navigator.clipboard.readText().then(arguments[0])")

    def saved(self, chart, kind, folder):
        self.devtools("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(folder)})
        self.one(f"[data-chart={chart}] [data-save={kind}]").click()
        path = folder / f"{chart}.{kind}"
        return self.wait(lambda: path.exists() and path.read_bytes())

    def print_to(self, path):
        """As the browser's own menu does."""
        self.wait(lambda: self.all("[data-unpacked]"))
        path.write_bytes(base64.b64decode(self.devtools("Page.printToPDF", {})["data"]))
