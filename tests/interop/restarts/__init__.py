"""Restarts and kills nodes under real clients, and checks that the clients do not notice.

`scenario` takes the steps, and `clusters` carries them out. `workload` is what every client's check
shares, and each other module has one kind of client. `apps` holds the programs that those run.
"""
