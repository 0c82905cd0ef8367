"""One offline HTML page that says what a lake holds and what its evidence shows."""
