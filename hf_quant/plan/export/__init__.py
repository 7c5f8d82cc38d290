"""The rules of an export to compressed-tensors, which planning and the writer both follow.

They need a model's names, shapes and formats, and none of its numbers.
"""
