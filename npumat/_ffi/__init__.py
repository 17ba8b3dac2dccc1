"""What every binding shares: finding libraries, owning C handles, signals and fork."""
