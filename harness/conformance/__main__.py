from harness.conformance.command import main

raise SystemExit(main())
