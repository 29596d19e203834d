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

# Each on another subject, so that none can be copied from one before it.
LONG_TEXTS = {
    "Russian": "Зимой библиотека закрывалась в шесть, но старый сторож разрешал студентам сидеть до ночи. Он приносил "
    "им чай, рассказывал, как в молодости работал на севере, и никогда не спрашивал, что они читают. Однажды в подвале "
    "лопнула труба, и все вместе до утра носили книги на второй этаж.",
    "Chinese": "这个村子以前靠种茶为生。后来年轻人都去了沿海的工厂，山上的茶园就慢慢荒了。"
    "三年前，一位退休的老师回到家乡，把旧学校改成了小旅馆，又请邻居教客人采茶和做饭。"
    "现在每到春天，路边就停满了外地来的汽车。",
    "Japanese": "祖母の台所には、大きな鉄の鍋がありました。日曜日になると、"
    "近所の子どもたちが集まって、豆を煮るのを手伝いました。火が強すぎると焦げるので、"
    "だれかがいつもそばで見ていなければなりません。",
    "Korean": "시장 입구의 국숫집은 새벽 네 시에 문을 연다. 첫 손님은 대개 밤새 일한 택시 기사들이다. "
    "주인은 삼십 년 동안 값을 두 번밖에 올리지 않았다.",
    "Dutch": "Na de overstroming besloot het waterschap de dijk niet te verhogen, maar de rivier meer ruimte te geven. "
    "Zeven boerderijen moesten verhuizen naar nieuwe terpen. In de uiterwaarden grazen nu paarden, en sinds vorige "
    "zomer broeden er weer lepelaars. Niet iedereen is tevreden, want de omweg naar school duurt een kwartier langer.",
    "French": "Le conseil municipal s'est réuni mardi soir pour décider du sort de l'ancienne halle aux grains. Les "
    "commerçants voudraient y installer un marché couvert, tandis qu'une association de parents réclame depuis des "
    "années une salle de sport. Selon l'architecte, la charpente est saine, mais la toiture doit être refaite avant "
    "l'hiver, ce qui coûtera davantage que prévu. Après trois heures de débat, le maire a proposé de consulter les "
    "habitants au printemps. Plusieurs élus ont quitté la séance sans voter.",
    "Italian": "Per fare un buon pane in casa servono soprattutto tempo e pazienza. La sera si mescolano farina, acqua "
    "tiepida e poco lievito, poi si lascia riposare l'impasto in un luogo fresco. Il mattino dopo si aggiunge il sale, "
    "si piega la pasta tre o quattro volte e si aspetta che raddoppi. Il forno deve essere molto caldo, con una "
    "ciotola d'acqua sul fondo, altrimenti la crosta resta pallida. Conviene non tagliarlo finché non è freddo.",
    "German": "Wer im Herbst über den Pass wandern will, sollte früh aufbrechen, denn am Nachmittag zieht oft Nebel "
    "aus dem Tal herauf. Der Weg führt zunächst durch einen Lärchenwald und dann über Geröll bis zu einer Hütte, die "
    "nur am Wochenende geöffnet ist. Früher trieben die Bauern hier ihr Vieh zum Markt, und an manchen Stellen sieht "
    "man noch die Mauern, die sie gegen Lawinen gebaut haben. Seit der Gletscher zurückgeht, muss die Strecke fast "
    "jedes Jahr neu markiert werden. Trinkwasser gibt es oberhalb der Baumgrenze nicht mehr.",
    "Portuguese": "Os pescadores da ilha saem antes do nascer do sol e só regressam quando o vento muda. Nos últimos "
    "anos, a sardinha tornou-se rara, e muitos passaram a levar turistas para ver as baleias. Os mais velhos "
    "desconfiam do novo negócio, embora reconheçam que paga melhor. No cais, as mulheres continuam a remendar as redes "
    "e a discutir o preço do gasóleo, enquanto as crianças mergulham junto ao farol.",
    "Spanish": "El observatorio se construyó en el desierto porque allí casi nunca llueve y el aire es muy seco. Los "
    "astrónomos trabajan por turnos de ocho noches y duermen de día en habitaciones sin ventanas. El agua llega en "
    "camiones desde la costa, igual que la comida y el correo. Cuando tiembla la tierra, cosa que ocurre a menudo, "
    "unos ganchos sujetan el espejo principal para que no se rompa. Después hay que revisar cada instrumento, y a "
    "veces se pierde una semana entera de mediciones. Aun así, pocos piden el traslado: dicen que en ningún otro "
    "lugar han visto un cielo parecido, y que el silencio acaba por hacerles falta cuando vuelven a la capital.",
}
