"""Models, whichever importer made them: their stored graphs, calls, generation and publishing."""
