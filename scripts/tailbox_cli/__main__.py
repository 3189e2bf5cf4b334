from tailbox_cli.main import main

main()
