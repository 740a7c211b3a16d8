"""Operations on batches of pixels, which run on the CPU or on a GPU."""
