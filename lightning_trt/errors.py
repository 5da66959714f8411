"""The errors that this package raises."""


class LightningTRTError(RuntimeError):
    """A model cannot be quantized, exported, built or run. The message suggests a fix."""


def check_format(source: object, version: object, max_version: int) -> None:
    """Reject `source`, a file or checkpoint entry, if its format `version` is too new."""
    if isinstance(version, int) and version > max_version:
        raise LightningTRTError(
            f"{source} has format {version}, and this lightning-trt reads up to {max_version}. "
            "Upgrade lightning-trt."
        )
