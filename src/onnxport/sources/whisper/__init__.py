"""Whisper in the layout of transformers as a source. The graphs are built from its weights, without torch."""
