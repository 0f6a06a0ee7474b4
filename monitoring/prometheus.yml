global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - simref.rules.yml

scrape_configs:
  - job_name: simref  # the rules and the dashboard select on this name
    static_configs:
      - targets: ["127.0.0.1:9555"]
