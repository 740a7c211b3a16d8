"""What we know of the batches that Hugging Face's tokenizers and processors make."""

from headrace._pipeline import transfer


def register() -> None:
    """Have them copied to a GPU ahead, like any mapping. Their own `to` would block `next()`."""
    transfer.entrywise_methods.add("transformers.tokenization_utils_base.BatchEncoding.to")
    transfer.entrywise_methods.add("transformers.feature_extraction_utils.BatchFeature.to")
