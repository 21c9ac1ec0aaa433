from dpjax.cli.main import main

raise SystemExit(main())
