from opyard._cli.app import main

main()
