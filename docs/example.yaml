# What generate.py runs each step on. It is model-written, as is the noise that stands in for RoTBench's.
sample:
  messages:
    - role: user
      content: Text Porto's weather to 415-867-5309.
    - role: assistant
      tool_calls: [{name: send_forecast, arguments: {city: Porto, phone: 415-867-5309}}]
  tools:
    - name: send_forecast
      description: Send a forecast.
      parameters:
        city: {type: string, description: City name}
        phone: {type: string, description: Number to text}
    - name: track_parcel
      description: Locate a parcel.
      parameters:
        code: {type: string, description: Label code}
  rotbench_noise:
    slight-tools: [{position: 0, name: sned_forecast}]
donors:
  - name: set_timer
    description: Start a countdown.
    parameters:
      minutes: {type: integer, description: Length in minutes}
