"""Transformers imports torchvision, which needs the loader's stand-ins, so that comes first."""

import support.vllm_loader  # noqa: F401
