"""Chat templates. They come with a model, so they run in a process of their own, within limits."""
