from opyard._cli.app import main

# A cluster's local workers are spawned, and so import this module again.
if __name__ == "__main__":
    main()
