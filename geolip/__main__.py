"""`python -m geolip`."""

from geolip.cli import main

raise SystemExit(main())
