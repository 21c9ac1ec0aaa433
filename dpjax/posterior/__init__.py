"""Result classes, prediction, summaries, and loading of saved results."""
