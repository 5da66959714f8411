"""Call an export directory as a server does: in a new process that cannot import torch."""

import pickle
import subprocess
import sys

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

_SERVER_SCRIPT = """
import pickle, sys
sys.modules["torch"] = None
import lightning_trt
model = lightning_trt.load(sys.argv[1])
calls = pickle.load(sys.stdin.buffer)
outputs = [model(**call) if isinstance(call, dict) else model(*call) for call in calls]
pickle.dump(outputs, sys.stdout.buffer)
"""


def call_in_subprocess(export_directory, calls):
    """Return the output of each of `calls`: a sequence of arguments or a dict of keywords."""
    request = pickle.dumps(tree_map_only(torch.Tensor, torch.Tensor.numpy, calls))
    command = [sys.executable, "-c", _SERVER_SCRIPT, export_directory]
    response = subprocess.check_output(command, input=request)
    return tree_map_only(np.ndarray, torch.from_numpy, pickle.loads(response))
