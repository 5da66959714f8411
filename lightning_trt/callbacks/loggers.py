"""Send settings and reports to TensorBoard, MLflow and Weights & Biases."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from lightning_trt import report
from lightning_trt.callbacks.internals import Trainer, get_classes
from lightning_trt.capture.patching import Patches
from lightning_trt.messages import describe_exception, log
from lightning_trt.report import page

_KEY_PREFIX = "lightning_trt"
# For each logger, the last value that it received for each subject.
_LOGGED_VALUES: WeakKeyDictionary[object, dict[str, object]] = WeakKeyDictionary()


def rename_metrics(trainer: Trainer, prefix: str | None) -> Patches:
    """Prepend `prefix` to logged metric names until the result is closed. With None, log none."""

    def log_metrics(original: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if prefix is not None:
            metrics = args[0] if args else kwargs.pop("metrics")
            renamed = {name if name == "epoch" else prefix + name: x for name, x in metrics.items()}
            original(renamed, *args[1:], **kwargs)

    patches = Patches()
    for logger in trainer.loggers if prefix != "" else ():
        patches.add(logger, log_metrics, "log_metrics")
    return patches


def log_settings(trainer: Trainer, callback_name: str, settings: dict[str, Any]) -> None:
    """Log a callback's `settings`, but not to `hparams.yaml`, from which the module is rebuilt."""
    name = f"{_KEY_PREFIX}/{callback_name}"
    parameters = {f"{name}/{key}": value for key, value in settings.items()}
    for logger in _iterate_outdated_loggers(trainer, name, settings):
        with _warn_on_error(logger):
            if _is_logger(logger, "TensorBoard"):
                _add_text(trainer, logger, name, json.dumps(settings, indent=2))
            elif _is_logger(logger, "MLFlow"):
                # The parameters of a run are immutable, so only the first settings are logged.
                existing = logger.experiment.get_run(logger.run_id).data.params
                if not any(key.startswith(f"{name}/") for key in existing):
                    logger.log_hyperparams(parameters)
            elif _is_logger(logger, "Wandb"):
                logger.experiment.config.update(parameters, allow_val_change=True)


def log_report(trainer: Trainer, content: report.Report, directory: Path) -> None:
    """Log the report `content` and the path of the export `directory`, without uploading files."""
    tags = {f"{_KEY_PREFIX}/export": str(directory)}
    tags[f"{_KEY_PREFIX}/verdict"] = content["verdict"]["title"]
    report_key = f"{_KEY_PREFIX}/report"
    for logger in _iterate_outdated_loggers(trainer, "report", content):
        with _warn_on_error(logger):
            if _is_logger(logger, "TensorBoard"):
                for key, text in (tags | {report_key: report.format_report(content)}).items():
                    _add_text(trainer, logger, key, text)
            elif _is_logger(logger, "MLFlow"):
                client = logger.experiment
                for key, text in tags.items():
                    client.set_tag(logger.run_id, key, text)
                client.log_dict(logger.run_id, content, f"{report_key}.json")
                client.log_text(logger.run_id, page.render_page(content), f"{report_key}.html")
            elif _is_logger(logger, "Wandb"):
                html = import_module("wandb").Html(page.render_page(content), inject=False)
                logger.experiment.summary.update(tags | {report_key: html})


def _iterate_outdated_loggers(trainer: Trainer, subject: str, value: object) -> Iterator[Any]:
    """Yield the loggers of rank 0 that have not yet received `value` for `subject`."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        logged_values = _LOGGED_VALUES.setdefault(logger, {})
        if logged_values.get(subject) != value:
            logged_values[subject] = value
            yield logger


def _is_logger(logger: object, service: str) -> bool:
    return isinstance(logger, get_classes(f"loggers.{service}Logger"))


def _add_text(trainer: Trainer, logger: Any, tag: str, text: str) -> None:
    # TensorBoard renders Markdown, in which indented lines are preformatted.
    logger.experiment.add_text(tag, textwrap.indent(text, "    "), trainer.global_step)
    logger.experiment.flush()


@contextmanager
def _warn_on_error(logger: object) -> Iterator[None]:
    """Turn an exception into a warning, so that an unreachable server does not fail an export."""
    try:
        yield
    except Exception as error:
        cause = describe_exception(error)
        log.warning("%s could not be written to (%s).", type(logger).__name__, cause)
