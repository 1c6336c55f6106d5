"""Operators over the vocabulary: log-probs, sampling, and n-gram drafts."""
