from tandem.cli import main

if __name__ == "__main__":  # vLLM spawns processes, which import this module again.
    main()
