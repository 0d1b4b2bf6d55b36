"""Tables: their files, their cells, the rules that they must pass, and the study that they hold."""
