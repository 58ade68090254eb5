"""kernelcat as an attention implementation of Hugging Face transformers. Only the submodules import transformers."""

_NAMES = ("kernelcat", "paged|kernelcat")


def register_transformers() -> None:
    """Make `attn_implementation="kernelcat"` and `"paged|kernelcat"` available, in `generate_batch` too.

    Call it before loading a model. Further calls change nothing.
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError("register_transformers needs transformers: pip install 'kernelcat[transformers]'") from error

    from kernelcat.compat.huggingface import admit, pass_on_token_counts, pass_on_window_mask, refuse_dropped_offsets
    from kernelcat.layers.huggingface.forward import attention_forward
    from kernelcat.layers.huggingface.masks import make_mask

    for name in _NAMES:
        AttentionInterface.register(name, attention_forward)
        AttentionMaskInterface.register(name, make_mask)
    admit(_NAMES)
    pass_on_token_counts(_NAMES)
    pass_on_window_mask(_NAMES)
    refuse_dropped_offsets(_NAMES)
