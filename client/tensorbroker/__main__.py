from tensorbroker.cli import main

raise SystemExit(main())
