from attribute_fixtures import search, word_model  # noqa: F401
