import io
import logging
import re
import sys
import threading
import time
from importlib.metadata import requires
from pathlib import Path
from types import SimpleNamespace

import pytest
from pytorch_lightning.callbacks import RichProgressBar, TQDMProgressBar

from lightning_trt import progress
from lightning_trt.callbacks import trainers
from lightning_trt.messages import log
from tests.harness import make_trainer


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def wait_for_text(text, read_output):
    deadline = time.monotonic() + 20
    while text not in read_output():
        assert time.monotonic() < deadline, read_output()
        time.sleep(0.01)


def test_fast_phase_is_silent_and_leaves_no_thread(capsys):
    thread_count = threading.active_count()
    with pytest.raises(ZeroDivisionError), progress.show_phase("Outer"):
        for number in progress.track_items([1, 0], "Inner"):
            assert 1 / number
    assert capsys.readouterr() == ("", "") and threading.active_count() == thread_count


def test_slow_phase_logs_one_line_without_terminal(monkeypatch, caplog):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0.3)
    with caplog.at_level(logging.INFO), progress.show_phase("Outer"):
        for _ in progress.track_items("a", "Inner \x1b[2J"):
            wait_for_text("Inner", lambda: caplog.text)
            time.sleep(0.3)
    (line,) = caplog.messages
    assert re.fullmatch(r"Inner \\x1b\[2J \(1/1\) \.\.\.", line)


def test_slow_phase_repeats_log_line_with_new_detail(monkeypatch, caplog):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    with caplog.at_level(logging.INFO), progress.show_phase("Slow") as set_detail:
        wait_for_text("Slow", lambda: caplog.text)
        set_detail("too soon")
        monkeypatch.setattr(progress, "_REPEAT_INTERVAL_SECONDS", 0)
        progress.set_detail("2/3")
    assert caplog.messages == ["Slow ...", "Slow (2/3) ..."]


def use_fake_terminal(monkeypatch):
    terminal = FakeTerminal()
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, terminal)
    return terminal


def test_terminal_shows_phase_and_clears_it(monkeypatch, caplog):
    trainer = make_trainer(TQDMProgressBar(), enable_progress_bar=True)
    terminal = use_fake_terminal(monkeypatch)
    with trainers.show_progress(trainer), progress.show_phase("[red]Slow"):
        wait_for_text("[red]Slow", terminal.getvalue)
        with progress.show_phase("Inner"):
            assert "Inner" in terminal.getvalue()
        log.info("A message")
    assert caplog.messages[-1] == "A message" and "Slow" not in caplog.text
    # The cursor is never hidden. The message begins on a cleared line, and so does later output.
    assert "\x1b[?25" not in terminal.getvalue()
    assert "\rA message\n" in terminal.getvalue()
    assert re.search(r"\r +\r+$", terminal.getvalue())


@pytest.mark.parametrize("bar_class", [RichProgressBar, None])
def test_terminal_without_tqdm_bar_gets_log_lines(bar_class, monkeypatch):
    bars = [bar_class()] if bar_class else []
    trainer = make_trainer(*bars, enable_progress_bar=bool(bars))
    terminal = use_fake_terminal(monkeypatch)
    with trainers.show_progress(trainer), progress.show_phase("[red]Slow"):
        wait_for_text("[red]Slow", terminal.getvalue)
    assert terminal.getvalue() == "[red]Slow ...\n"


def test_nonzero_rank_shows_no_progress(monkeypatch):
    trainer = SimpleNamespace(is_global_zero=False, progress_bar_callback=None)
    terminal = use_fake_terminal(monkeypatch)
    with trainers.show_progress(trainer), progress.show_phase("Slow"):
        time.sleep(0.1)
    assert terminal.getvalue() == ""


def test_rich_is_not_a_dependency():
    # Lightning would switch to its Rich progress bar.
    text = Path(__file__).parents[1].joinpath("pyproject.toml").read_text()
    names = re.findall(r'"([\w-]+)', text.partition("dependencies = [")[2].partition("\n]")[0])
    requirements = [
        *names,
        *(
            requirement
            for name in names
            for requirement in requires(name) or ()
            if "extra" not in requirement
        ),
    ]
    assert "torch" in requirements and not [
        name for name in requirements if re.match(r"rich\b", name)
    ]
