"""Tables, figures, the benchmark and the user study, built on the three scripts."""
