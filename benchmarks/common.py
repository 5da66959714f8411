"""Command-line arguments and Markdown output. Importing this module disables warnings and logs."""

import argparse
import contextlib
import io
import logging
import os
import platform
import warnings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import torch

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)


def suppress_stdout():
    return contextlib.redirect_stdout(io.StringIO())


def make_parser(description):
    """Return a parser whose positional argument `names` is the filter for `select_models`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help="run only models whose name contains one of these")
    return parser


def select_models(models, substrings):
    """Yield the items of `models` whose key contains one of `substrings`, or all if it is empty."""
    for name, model in models.items():
        if not substrings or any(substring in name for substring in substrings):
            yield name, model


def print_header(*columns, device="cpu"):
    hardware = torch.cuda.get_device_name() if device == "cuda" else platform.machine()
    print(f"torch {torch.__version__}, {hardware}, {torch.get_num_threads()} thread(s)\n")
    print_row(*columns)
    print("|" + "---|" * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
