"""The same few sentences in several scripts, written by a model for these tests."""

TEXTS = {
    "English": "The train left the small station early in the morning. From the window she saw fields, a river and an "
    "old bridge. Her brother was waiting for her in the city, and together they went to buy bread.",
    "German": "Der Zug verließ den kleinen Bahnhof früh am Morgen. Aus dem Fenster sah sie Felder, einen Fluss und "
    "eine alte Brücke. Ihr Bruder wartete in der Stadt auf sie.",
    "Spanish": "El tren salió de la pequeña estación por la mañana. Desde la ventana vio campos, un río y un puente "
    "viejo. Su hermano la esperaba en la ciudad.",
    "Russian": "Поезд ушёл от маленькой станции рано утром. Из окна она видела поля, реку и старый мост.",
    "Chinese": "火车一大早就离开了小站。她从窗口看到了田野、一条河和一座旧桥。她的哥哥在城里等她。",
    "Japanese": "電車は朝早く小さな駅を出ました。窓から畑と川と古い橋が見えました。兄が町で待っていました。",
    "Python": "def wait_for(train, station):\n    while train.position != station.position:\n        time.sleep(1)\n"
    "    return [each for each in train.passengers if each.destination == station]\n",
}
