from zeromatrix.cli import main

main()
