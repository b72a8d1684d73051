# Runs install.sh on every board of an inventory. See inventory.yml and docs/boards.md.
#   ansible-playbook -K -i inventory.yml deploy/playbook.yml -e fedflock_invite_file=$PWD/invite
# -K asks for the password that sudo needs on the boards.
- name: Make each board a fedflock device
  hosts: boards
  become: true
  gather_facts: false
  vars:
    staging: /var/cache/fedflock-install
    checkout: "{{ playbook_dir | dirname }}"

  tasks:
    - name: Build a wheel of this checkout
      ansible.builtin.command:
        argv:
          - "{{ ansible_playbook_python }}"
          - -m
          - pip
          - wheel
          - --no-deps
          - --wheel-dir={{ checkout }}/dist
          - "{{ checkout }}"
      register: built
      delegate_to: localhost
      become: false
      run_once: true # noqa: run-once[task]
      changed_when: false
      when: fedflock_wheel is undefined

    - name: Note which wheel to install
      ansible.builtin.set_fact:
        wheel: >-
          {{ fedflock_wheel if fedflock_wheel is defined
             else checkout ~ '/dist/' ~ built.stdout | regex_search('fedflock-[^ ]+[.]whl') }}

    - name: Make a folder that only root can read
      ansible.builtin.file:
        path: "{{ staging }}"
        state: directory
        mode: "0700"

    - name: Copy the installer and the wheel
      ansible.builtin.copy:
        src: "{{ item }}"
        dest: "{{ staging }}/"
        mode: "0600"
      loop:
        - install.sh
        - fedflock-service
        - fedflock.service
        - "{{ wheel }}"

    - name: Copy the invite
      ansible.builtin.copy:
        src: "{{ fedflock_invite_file }}"
        dest: "{{ staging }}/invite"
        mode: "0600"
      no_log: true
      when: fedflock_invite_file is defined

    - name: Install, start and check the service
      ansible.builtin.command:
        argv: >-
          {{ ['bash', staging ~ '/install.sh', '--from', staging ~ '/' ~ wheel | basename]
             + (['--invite-file', staging ~ '/invite'] if fedflock_invite_file is defined else [])
             + fedflock_install_options | default([]) | map('string') | list
             + ['--', '--name', inventory_hostname]
             + fedflock_client_options | default([]) | map('string') | list }}
      register: installed
      changed_when: "'Nothing has changed' not in installed.stdout"
