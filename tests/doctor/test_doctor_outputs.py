"""The three outputs of one real run, whose file name and source look like markup."""

import html
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from doctor_kit import Command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

NAME = "<img src=x onerror=alert(1)> & é.py"
LINE = 'time.sleep(0.02)  # </pre><script>document.title = "taken"</script>'
SCRIPT = f"""
import time
from torch.utils.data import DataLoader

class Remote:
    def __len__(self):
        return 100_000
    def __getitem__(self, index):
        {LINE}
        return index

for batch in DataLoader(Remote(), batch_size=8, num_workers=2):
    time.sleep(0.02)
"""
# The page allows no script, so one around it does the looking.
INSPECTOR = """<!doctype html><meta charset="utf-8"><iframe width="{width}" src="report.html"
onload="const page = this.contentDocument, all = name => [...page.querySelectorAll(name)];
const drawn = name => all(name).filter(one => one.getBoundingClientRect().width > 0).length;
document.querySelector('output').textContent = JSON.stringify({{
  title: page.title, text: page.body.innerText, marked: all('mark').map(one => one.textContent),
  foreign: all('script, img, link, iframe, [src], [href]').length,
  requests: this.contentWindow.performance.getEntriesByType('resource').length,
  waits: drawn('rect.wait'), loads: drawn('rect.work'), memory: drawn('polyline'),
  bars: drawn('.bar i'), overflow: page.body.scrollWidth - page.body.clientWidth,
}})"></iframe><output></output>"""


def in_browser(browser, folder, width):
    (folder / "inspector.html").write_text(INSPECTOR.format(width=width), encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"]
    flags += [f"--user-data-dir={folder / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *flags, "--dump-dom", (folder / "inspector.html").as_uri()]
    dump = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<output>(.*)</output>", dump, re.DOTALL)[1]))


@pytest.mark.slow
def test_text_json_and_page_say_the_same(tmp_path):
    doctor = Command(tmp_path)
    result = doctor.run("--seconds", "5", "--html", "report.html", doctor.write(NAME, SCRIPT))

    report = json.loads((tmp_path / "report.json").read_text())
    assert list(report) == ["version", "verdict", "prescription", "tuning", "loaders", "findings"]
    (finding,), verdict = report["findings"], report["verdict"]
    assert list(finding) == ["code", "message", "file", "line", "evidence", "fix"]
    assert (finding["file"], finding["line"]) == (str(tmp_path / NAME), 9)
    assert (result.status, verdict["ending"], finding["code"]) == (0, "time", "slow-storage")
    assert verdict["wait_share"] == pytest.approx(0.75, abs=0.15)
    assert verdict["speedup"] == pytest.approx(1 / (1 - verdict["wait_share"]), rel=0.02)

    assert "\x1b" not in result.out + result.err and len(result.out.splitlines()) <= 24
    assert " ".join(result.out.split()).startswith(f"stoker doctor: {verdict['text']}")
    assert f"{NAME}:9" in result.out and LINE in result.out

    browser = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if browser is None:
        pytest.skip("the page was not looked at: chromium is not on PATH")
    page = in_browser(browser, tmp_path, width=420)
    assert NAME in page["title"] and LINE in page["marked"][0]
    assert (page["foreign"], page["requests"], page["overflow"]) == (0, 0, 0)
    for text in (verdict["text"], finding["message"], finding["fix"], f"{NAME}:9", "worker 1"):
        assert text in page["text"]
    assert page["waits"] and page["loads"] and page["memory"] == 3 and page["bars"] >= 3
