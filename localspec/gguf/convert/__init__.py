"""From a safetensors checkpoint to a GGUF file, without torch."""

from localspec.gguf.convert.writer import convert_checkpoint

__all__ = ["convert_checkpoint"]
