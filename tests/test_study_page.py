"""The user study's page in a real browser. Iframes stand in for tabs, as they too share storage."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from support import ROOT

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --virtual-time-budget=3000 --dump-dom"
)
SCENARIOS = """
async function openTab(source, name, confirmResult = true) {
  const frame = Object.assign(document.createElement("iframe"), { srcdoc: source });
  Object.assign(frame, { width: 1366, height: 650 });
  await new Promise((resolve) => (document.body.appendChild(frame).onload = resolve));
  const tab = frame.contentWindow, $ = (id) => tab.document.getElementById(id), prompts = [];
  const findAll = (selector) => [...tab.document.querySelectorAll(selector)];
  tab.confirm = (message) => (prompts.push(message), confirmResult);
  tab.requestAnimationFrame = () => {};
  $("name").value = name ?? "";
  $("name").dispatchEvent(new Event("input"));
  $("name").dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
  const chooseRow = (row) => findAll(`[value="${row}"]`).forEach((radio) => radio.click());
  return {
    tab, $, prompts, findAll,
    answerQuestions: (...rows) => rows.forEach((row) => (chooseRow(row), $("next").click())),
    getState: () => [$("heading").textContent, $("name").value, findAll(":checked").length],
    warnsOnClose: () => !tab.dispatchEvent(new Event("beforeunload", { cancelable: true })),
    saveAnswers() {
      let file;
      tab.URL.createObjectURL = (blob) => ((file = blob), "#");
      tab.HTMLAnchorElement.prototype.click = () => {};
      tab.Blob = function ([text]) { return JSON.parse(text); };
      $("save").click();
      return file;
    },
  };
}

(async () => {
  const results = { layouts: [] }, [page] = pages;
  const older = await openTab(page, "Ann"), newer = await openTab(page, "ann ");
  newer.answerQuestions(1, 1, 2);
  older.answerQuestions(2);
  results.saved = (await openTab(page, "Ann")).saveAnswers();

  const saver = await openTab(page, "Ed", false);
  const getSaveState = () => [saver.$("save-status").textContent, saver.warnsOnClose()];
  saver.answerQuestions(1, 1, 1);
  saver.$("leave").click();
  results.cancelledLeave = [[...saver.prompts], saver.$("end").hidden];
  results.beforeSave = getSaveState();
  results.sitting = saver.saveAnswers().sitting;
  results.afterSave = getSaveState();
  saver.$("back").click();
  saver.answerQuestions(2);
  results.afterChange = getSaveState();
  saver.saveAnswers();
  saver.$("leave").click();
  results.savedLeave = [saver.prompts.length, saver.$("welcome").hidden];

  const abandoned = await openTab(page, "Bo");
  abandoned.answerQuestions(1);
  results.unnamed = (await openTab(page)).getState();
  results.otherName = (await openTab(page, "Cy")).getState();
  results.sameName = (await openTab(page, "Bo", false)).getState();
  results.returning = (await openTab(page, "Bo")).getState();
  abandoned.tab.Date.now = () => Date.now() + 11 * 60 * 1000;
  await new Promise((resolve) => setTimeout(resolve, 1500));
  results.idle = abandoned.getState();
  results.idleText = abandoned.tab.document.body.innerText;

  for (const source of pages) {
    const { tab, findAll } = await openTab(source, "Di");
    const { scrollWidth, scrollHeight } = tab.document.documentElement;
    const getBox = (selector) => findAll(selector)[0].getBoundingClientRect();
    results.layouts.push({
      overflow: [scrollWidth - 1366, scrollHeight - 650],
      referenceBottom: Math.max(getBox("#context").bottom, getBox("#truth").bottom),
      rowTop: getBox(".row").top,
      text: tab.document.body.innerText,
    });
  }
  document.body.textContent = JSON.stringify(results);
})();
"""


def make_page(method_count, coordinates):
    motion = [[[0] * coordinates]] * 2
    rows = [[motion] * 10] * method_count
    question = {"context": motion, "truth": motion, "rows": rows, "bones": [], "dots": [0]}
    content = {"study": f"{method_count} {coordinates}", "questions": [question] * 3}
    content |= {"simulated": True, "fps": 9, "panel": 9, "tilt": 0}
    template = (ROOT / "experiments/user_study.html").read_text(encoding="utf-8")
    return template.replace("{{study}}", json.dumps(content))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("browser")
    pages = [make_page(count, coordinates) for count in (2, 3, 4) for coordinates in (2, 3)]
    script = f"const pages = {json.dumps(pages)};".replace("<", "\\u003c") + SCENARIOS
    (path := directory / "scenarios.html").write_text(f"<body><script>{script}</script>", "utf-8")
    root_flags = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [BROWSER, *FLAGS.split(), *root_flags, f"--user-data-dir={directory}", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120)
    return json.loads(html.unescape(re.search(r"<body>(\{.*\})", dom.stdout)[1]))


def test_older_tab_changes_only_the_clicked_answer(results):
    expected = [{"realism": row, "precision": row} for row in (2, 1, 2)]
    assert results["saved"]["answers"] == expected and results["saved"]["participant"] == "Ann"


def test_enter_starts_a_session_only_with_a_name(results):
    assert results["otherName"] == ["Sequence 1 of 3", "", 0]
    assert results["unnamed"] == ["Motion study", "", 0]


def test_abandoned_session_is_restored_only_for_its_participant(results):
    assert results["sameName"] == results["idle"] == ["Motion study", "", 0]
    assert results["returning"] == ["Sequence 2 of 3", "", 0]


def test_leaving_with_unsaved_answers_warns(results):
    (prompt,), is_end_hidden = results["cancelledLeave"]
    assert "Ed's answers are not saved" in prompt and not is_end_hidden
    assert results["savedLeave"] == [1, False]  # no second prompt, and the welcome page is shown
    assert "Enter the same name to finish and save" in results["idleText"]


def test_save_status_follows_the_answers(results):
    unsaved = ["These answers are not saved yet.", True]
    assert results["beforeSave"] == results["afterChange"] == unsaved
    status, warns_on_close = results["afterSave"]
    assert f"Saved as answers-{results['sitting']}.json" in status and not warns_on_close


def test_criteria_are_visible_on_welcome_and_question_pages(results):
    for text in [results["idleText"], *(layout["text"] for layout in results["layouts"])]:
        assert "could a body move like this" in text and "match the truth" in text


def test_references_are_above_the_rows_and_four_rows_fit_a_small_laptop(results):
    assert [layout["overflow"] for layout in results["layouts"]] == [[0, 0]] * 6
    assert all(layout["referenceBottom"] <= layout["rowTop"] for layout in results["layouts"])
