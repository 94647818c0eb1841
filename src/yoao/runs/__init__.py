"""From a job to its results, with or without a folder, for Python and the command alike."""
