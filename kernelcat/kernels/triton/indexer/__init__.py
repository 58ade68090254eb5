"""The indexer of sparse attention: its cache of keys, their scores, and the choice of the best."""
