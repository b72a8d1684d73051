# An example for playbook.yml. A board joins under its name here.
boards:
  vars:
    ansible_user: pi
    # For install.sh.
    fedflock_install_options: [--user, pi]
    # For `fedflock client`. The paths are on the board.
    fedflock_client_options: [--data, faults=/home/pi/readings.csv, --max-temperature, 75]
  hosts:
    pump-1:
      ansible_host: pump-1.local
    pump-2:
      ansible_host: pump-2.local
    camera-1:
      ansible_host: camera-1.local
      ansible_user: nvidia
      fedflock_install_options: []
      fedflock_client_options: [--data, parts=/srv/photos, --model, /srv/models.py:build]
