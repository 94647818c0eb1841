from yoao.cli.app import main

main()
