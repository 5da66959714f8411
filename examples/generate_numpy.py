"""Decode greedily from the export of a Hugging Face model, with NumPy alone.

    python examples/generate_numpy.py EXPORT_DIRECTORY TOKEN_ID [TOKEN_ID ...]

It serves a decoder-only model, or an encoder-decoder of text with `--start-token`. The manifest
says which inputs start empty, and which output feeds which input of the next call.
"""

import argparse

import numpy as np

import lightning_trt


def generate_tokens(loaded, prompt, token_count, start_token=None):
    """Return `token_count` new tokens for each row of `prompt`, which has no padding."""
    partitions = loaded.manifest.partitions
    decoder = next(x for x in partitions if x.state and x.state.length_axes)
    batch_size = len(prompt)
    inputs = {"input_ids": prompt, "attention_mask": np.ones_like(prompt)}

    def run_partition(partition):
        outputs = loaded.runners[partition.name](inputs)
        inputs.update({x.feeds: outputs[x.name] for x in partition.outputs if x.feeds})
        return outputs

    tokens = prompt
    if start_token is not None:
        encoder = next(x for x in partitions if x.module != decoder.module)
        inputs["encoder_outputs_last_hidden_state"] = run_partition(encoder)["last_hidden_state"]
        # The initializer computes the keys and the values of cross-attention.
        run_partition(next(x for x in partitions if x.state and not x.state.length_axes))
        tokens = np.full((batch_size, 1), start_token)
    for spec in (x for x in decoder.inputs if x.name in decoder.state.length_axes):
        shape = [batch_size, *spec.opt[1:]]
        shape[decoder.state.length_axes[spec.name]] = 0
        inputs[spec.name] = np.zeros(shape, spec.dtype)

    length = 0
    generated = []
    for _ in range(token_count):
        positions = np.arange(length, length + tokens.shape[1])
        length += tokens.shape[1]
        for name in decoder.state.chunk_inputs:
            inputs[name] = np.tile(positions, (batch_size, 1)) if "position" in name else tokens
        for name in decoder.state.history_inputs:
            inputs[name] = np.ones((batch_size, length), np.int64)
        tokens = run_partition(decoder)["logits"][:, -1:].argmax(2)
        generated.append(tokens)
    return np.concatenate(generated, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory")
    parser.add_argument("prompt", nargs="+", type=int, help="token ids")
    parser.add_argument("--token-count", type=int, default=20)
    parser.add_argument("--start-token", type=int, help="`decoder_start_token_id`, 0 for T5")
    arguments = parser.parse_args()
    loaded = lightning_trt.load(arguments.directory)
    prompt = np.array([arguments.prompt], np.int64)
    print(*generate_tokens(loaded, prompt, arguments.token_count, arguments.start_token)[0])


if __name__ == "__main__":
    main()
