scratch_words = None
