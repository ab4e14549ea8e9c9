"""The web page: static files, which call the REST API as any client does."""
