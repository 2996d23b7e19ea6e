from gpcox.cli.main import main

main(prog_name="gpcox")
