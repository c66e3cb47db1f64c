from shardstream_cli.main import main

main()
