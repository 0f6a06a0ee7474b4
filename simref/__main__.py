from simref.cli import main

main(prog_name="simref")
