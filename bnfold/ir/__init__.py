"""The intermediate representation: a def-use index of a model, constant evaluation, shape inference and editing."""
