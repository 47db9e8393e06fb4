from shardmesh_cli.main import main

main()
