from harness.simulate.command import main

main()
