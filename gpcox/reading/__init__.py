"""From files and data frames, as people have them, to `Events` and `Counts`."""
