"""Record a running model: its modules, their calls, and the dataflow inside them.

This is the order in which the torch function modes of all packages stack, outermost first. A torch
call reaches the innermost mode first, and each mode sees the calls that the modes inside it make.
A mode in brackets is not always present.

    training step        [Tracer] > [_PointMode]
    tracing a call       IsolationMode > Tracer
    calibration          IsolationMode > [_PointMode]
    export, eager run    IsolationMode > _LenCallerFinder > [_PointMode]
    export, trace        IsolationMode > torch.export's modes > _ProvenanceMode > _RewriteMode
                         > [_PointMode]
    side-by-side run     [IsolationMode] > _OutputHookMode > [_PointMode]

- `IsolationMode` (capture/isolation.py) is entered with a replica. It is outermost, so that it
  also redirects the writes of the other modes. A nested replica adds another.
- `Tracer` (capture/tracer.py) is entered by the outermost traced module. A step has it only while
  a `Recorder` records the dataflow.
- `_PointMode` (simulation/simulation.py) is entered by each module that has functional quantization
  points, and is popped while a child module runs. It identifies an operator by counting, so it is
  innermost: it counts the model's operators, and none that a rewrite creates. A module that merges
  adapters, and each module inside it, enters one too.
- `_RewriteMode` (export/rewrites/mode.py) replaces operators. `_ProvenanceMode` is outside it, and
  so records the replacements.
- `_LenCallerFinder` (export/torch_export.py) only observes. `_OutputHookMode`
  (runtime/side_by_side.py) replaces the outputs of operators by an engine's.

Where no mode is active, `attention.disable_fast_path` enters an empty one around attention layers,
since any mode disables torch's fused attention.
"""
