"""What a function can load and store, and what the evaluator knows of each such place."""
